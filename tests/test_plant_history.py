"""Logs with a row for each time stamp. A row's first tag is its number, so steps can be listed."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import gymnasium as gym
import numpy as np
import openpyxl
import pytest
import torch
from gymnasium.spaces import Box

import mbrl_il
from mbrl_il import Problem
from mbrl_il.cli import main
from mbrl_il.errors import InputError
from mbrl_il.logs import infer_spaces, read_transitions

HEADER = "Timestamp,TI 101,PI 102,FV 100,FV 200"
COLUMNS = {"time": "Timestamp", "obs": ["TI 101", "PI 102"], "action": "FV 100"}
START, MINUTE = datetime(2024, 2, 1, 23, 30), timedelta(minutes=1)
SPACES = Box(-np.inf, np.inf, (2,)), Box(0, 100, (1,))
QUICK = {"out": False, "round_steps": 500, "planner.iterations": 1, "learner.updates": 1}


def cost(obs, action, next_obs):
    return next_obs[:, 0] - action[:, 0]


def lines(count=60, stamp=str, start=START, period=MINUTE):
    return [f"{stamp(start + i * period)},{i},{i % 7 / 4},{i % 5 + 0.5},1" for i in range(count)]


def steps(*stretches):
    return [(i, i + 1) for first, last in stretches for i in range(first, last)]


@pytest.fixture
def write(tmp_path):
    def write(rows, header=HEADER, name="historian.csv"):
        (tmp_path / name).write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
        return tmp_path / name

    return write


def read(path, columns=COLUMNS, terminated=None, **options):
    problem = Problem(*SPACES, reward=cost, terminated=terminated)
    return read_transitions(path, problem, columns, **options)


def pairs(rows):
    return list(zip(rows.obs[:, 0].int().tolist(), rows.next_obs[:, 0].int().tolist(), strict=True))


def test_each_step_leads_from_a_row_to_the_next(write, capsys):
    rows = read(write(lines(4)))
    assert rows.obs.tolist() == [[0, 0], [1, 0.25], [2, 0.5]]
    assert rows.next_obs.tolist() == [[1, 0.25], [2, 0.5], [3, 0.75]]
    assert rows.action.tolist() == [[0.5], [1.5], [2.5]]
    assert rows.reward.tolist() == [0.5, 0.5, 0.5]
    assert rows.truncated.tolist() == [False, False, True]
    assert not rows.terminated.any()
    assert capsys.readouterr().err == (
        "mbrl-il: historian.csv: used 4 of 4 rows, 1 min apart, as 3 steps in 1 episode. "
        "None set aside.\n"
    )


def test_gaps_and_missing_cells_end_episodes(write, capsys):
    text = lines()
    for row, word in {0: "Bad", 20: "I/O Timeout", 22: "", 30: "Bad", 31: "NaN"}.items():
        text[row] = text[row].replace(f",{row},", f",{word},")
    text[40] = text[40].removesuffix(",1") + ",Bad"  # not a column in use
    text[50] = text[50].removesuffix(",1")  # the cells of a short row may have shifted
    rows = read(write(text[:10] + text[12:] + [text[5], "Average,3,3,3,3"]))
    assert pairs(rows) == steps((1, 9), (12, 19), (23, 29), (32, 49), (51, 59))
    assert rows.obs[~rows.follows(), 0].tolist() == [1, 12, 23, 32, 51]
    assert capsys.readouterr().err == (
        "mbrl-il: historian.csv: used 51 of 60 rows, 1 min apart, as 46 steps in 5 episodes "
        "(1 gap in time). Set aside 9: 6 with a missing number (most in 'TI 101'; 'Bad', "
        "'I/O Timeout', 'NaN'), 1 with no time stamp, 1 repeated, 1 with no neighbour in time.\n"
    )


def test_equal_readings_do_not_link_two_episodes(write):
    text = [f"{START + i * MINUTE},1,1,1,1" for i in (0, 1, 2, 9, 10, 11)]
    assert read(write(text)).follows().tolist() == [False, True, False, True]


@pytest.mark.parametrize("seed", range(8))
def test_no_step_spans_a_hole_however_the_rows_are_arranged(write, seed):
    rng = np.random.default_rng(seed)
    text = lines(300, lambda time: time + timedelta(seconds=rng.uniform(-6, 6)))
    lost, bad = rng.random((2, 300)) < 0.06
    for row in np.flatnonzero(bad):
        text[row] = text[row].replace(f",{row},", ",Bad Input,")
    text = [text[row] for row in np.flatnonzero(~lost)]
    text += text[100:130]
    text = [text, text[::-1], text[150:] + text[:150], list(rng.permutation(text))][seed % 4]
    units = ",degC,bar,%,%"
    path = write([units, *text[:99], "", HEADER, units, *text[99:]], f"Unit 3\n\n{HEADER}")
    sound = ~lost & ~bad
    assert pairs(read(path)) == [(i, i + 1) for i in range(299) if sound[i] and sound[i + 1]]


@pytest.mark.parametrize(
    "stamp",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.%f0+05:30", "%Y-%m-%d %H:%M:%S -0800"),
        *("%Y/%m/%d %H:%M", "%Y-%m-%d %H:%M:%S CET", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%SZ"),
        *("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%y %H:%M:%S", "%m/%d/%y %H:%M"),
        *("%y-%m-%d %H:%M", "%d-%b-%y %H:%M:%S.0", '"%a, %B %d, %Y %I:%M\u202f%p"'),
        *('"%d.%m.%Y %H:%M:%S,000"', "%d%b%Y:%H:%M:%S", "%a %b %d %H:%M:%S %Y"),
        lambda time: time.replace(tzinfo=UTC).timestamp(),
        lambda time: round(time.replace(tzinfo=UTC).timestamp() * 1000),
        lambda time: round((time - datetime(1899, 12, 30)) / timedelta(1), 5),
        lambda time: f"{time:%d/%m/%Y}" if time.hour + time.minute == 0 else f"{time:%d/%m/%Y %R}",
        lambda time: f"{(time - START) // MINUTE // 60 + 30}:{(time - START) // MINUTE % 60:02}:00",
    ],
)
def test_time_stamps_are_read_as_they_are_written(write, stamp):
    text = lines(70, (lambda time: time.strftime(stamp)) if isinstance(stamp, str) else stamp)
    assert pairs(read(write(text[:50] + text[51:]))) == steps((0, 49), (51, 69))


def test_dates_that_can_be_read_two_ways_are_refused_until_told(write):
    days = datetime(2024, 1, 12, 8), datetime(2024, 2, 1, 8)
    text = [f"{days[i // 5] + i * MINUTE:%d/%m/%Y %H:%M},{i},0,1,1" for i in range(10)]
    with pytest.raises(InputError, match="'12/01/2024 08:00'.*day first or month first.*time_form"):
        read(write(text))
    assert pairs(read(write(text), time_format="%d/%m/%Y %H:%M")) == steps((0, 4), (5, 9))
    assert pairs(read(write(text), time_format="%m/%d/%Y %H:%M")) == steps((5, 9), (0, 4))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("zone", "start", "minutes"),
    [
        ("Europe/Berlin", datetime(2024, 3, 30, 23), 1),
        ("Europe/Berlin", datetime(2024, 10, 26, 23), 1),
        ("Europe/London", datetime(2023, 10, 28, 23), 15),
        ("America/Chicago", datetime(2024, 3, 10, 6), 10),
        ("America/Chicago", datetime(2024, 11, 3), 60),
        ("Australia/Adelaide", datetime(2024, 4, 6, 14), 1),
    ],
)
def test_daylight_saving_breaks_nothing(write, capsys, zone, start, minutes, order):
    def local(time):
        return time.astimezone(ZoneInfo(zone))

    for stamp in (local, lambda time: local(time).replace(tzinfo=None)):
        text = lines(240, stamp, start.replace(tzinfo=UTC), minutes * MINUTE)
        assert pairs(read(write(text[::order]))) == steps((0, 239))
    assert capsys.readouterr().err.count("1 episode (1 daylight saving change)") == 1


def test_an_hour_lost_on_another_day_is_a_gap(write):
    text = lines(240, start=datetime(2024, 3, 26))
    assert pairs(read(write(text[:120] + text[180:]))) == steps((0, 119), (180, 239))


def test_a_repeated_hour_that_was_sorted_is_set_aside(write, capsys):
    def local(time):
        return time.astimezone(ZoneInfo("Europe/Berlin")).replace(tzinfo=None)

    text = sorted(lines(300, local, datetime(2024, 10, 26, 23, tzinfo=UTC)))
    assert pairs(read(write(text))) == steps((0, 59), (180, 299))
    assert "120 with other values for the same time, as when daylight" in capsys.readouterr().err


def test_other_formats_and_a_date_beside_a_clock(write, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Date", "Clock", *HEADER.split(",")])
    times = [START + i * MINUTE for i in range(60)]
    for i, time in enumerate(times):
        book.active.append([time.date(), time.time(), time, "Bad" if i == 9 else i, 0.5, 1.5, 1])
    book.save(tmp_path / "book.xlsx")
    text = write(lines()[:9] + lines()[10:])
    duckdb.read_csv(str(text)).write_parquet(str(tmp_path / "history.parquet"))
    tags = {"TI 101": np.where(np.arange(60) == 9, np.nan, np.arange(60)), "PI 102": np.ones(60)}
    tags |= {"Timestamp": np.array(times, "datetime64[ns]"), "FV 100": np.ones(60)}
    np.savez(tmp_path / "history.npz", **tags)
    for name in ("book.xlsx", "history.parquet", "history.npz"):
        assert pairs(read(tmp_path / name)) == steps((0, 8), (10, 59))
    rows = read(tmp_path / "book.xlsx", COLUMNS | {"time": ["Date", "Clock"]})
    assert pairs(rows) == steps((0, 8), (10, 59))


def test_time_stamps_need_no_heading(write):
    path = write(lines(), HEADER.removeprefix("Timestamp"))
    assert pairs(read(path, COLUMNS | {"time": "column 1"})) == steps((0, 59))


def test_a_termination_ends_an_episode_until_the_plant_is_back(write, capsys):
    rows = read(write(lines(12)), terminated=lambda s, a, n: (n[:, 0] >= 4) & (n[:, 0] <= 7))
    assert pairs(rows) == steps((0, 4), (8, 11))
    assert rows.terminated.tolist() == [False] * 3 + [True] + [False] * 3
    assert "Set aside 3: 3 after a termination." in capsys.readouterr().err


def test_a_column_can_give_the_reward(write):
    path = write(lines(3))
    rows = read_transitions(path, Problem(*SPACES), COLUMNS | {"reward": "FV 200"})
    assert rows.reward.tolist() == [1, 1]
    with pytest.raises(InputError, match="it has no reward. Give `reward`"):
        mbrl_il.train(logs=path, log_columns=COLUMNS)


def test_the_action_space_spans_what_the_plant_has_seen(write, capsys):
    text = lines(200)
    text[70] = text[70].replace(",0.5,1", ",-9999,1")
    assert infer_spaces(write(text), COLUMNS) == (SPACES[0], Box(0.5, 4.5, (1,)))
    assert pairs(read(write(text))) == steps((0, 69), (71, 199))
    assert "1 with a value outside its space" in capsys.readouterr().err


def changed(row, old, new):
    return [line.replace(old, new) if i == row else line for i, line in enumerate(lines())]


IRREGULAR = np.random.default_rng(0).exponential(60, 200).cumsum()
REFUSALS = {
    "row 8, column 'Timestamp' holds '2024-02-31 23:37:00'": changed(7, "02-01", "02-31"),
    "row 1, column 'Timestamp' holds 'shift A'": lines(9, lambda time: "shift A"),
    "all its rows have the same time stamp": lines(9, datetime.date),
    "may lack their seconds": lines(60, lambda time: f"{time:%F %R}", period=MINUTE / 6),
    "have no date, and start again": lines(60, datetime.time),
    "not evenly spaced": [f"{START + timedelta(seconds=s)},1,2,3,4" for s in IRREGULAR],
    "row 31 is a header with other": [*lines(30), "Timestamp,PI 102,TI 101,FV 100,FV 200"],
    "column 'PI 102' holds 'OPEN'": [f"{START + i * MINUTE},1,OPEN,3,4" for i in range(9)],
    "row 10, column 'PI 102' holds '0.5-', which is not": changed(9, ",0.5,4.5", ",0.5-,4.5"),
    "holds '1,75'. Its decimal mark": changed(9, ",0.5,4.5", ',"1,75",4.5'),
    "row 1, column 'FV 100' holds '350'": [f"{START + i * MINUTE},1,2,350,4" for i in range(9)],
    "no two rows in succession can be used. Set aside 9: 5 with a missing number (most in "
    "'PI 102'": [f"{START + i * MINUTE},1,{'2' * (i % 2)},3,4" for i in range(9)],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_used_is_refused_by_its_cause(write, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(write(REFUSALS[cause]))


def test_the_mapping_is_checked(write):
    with pytest.raises(InputError, match="a row for each time stamp, map 'time'"):
        read(write(lines()), {"obs": COLUMNS["obs"], "action": ["FV 100"]})
    with pytest.raises(InputError, match=r"names \['next_obs'\]. Beside 'time'"):
        read(write(lines()), COLUMNS | {"next_obs": "FV 200"})


def test_training_and_telling_from_python(write, capsys):
    text = lines(90)
    with mbrl_il.Run(logs=write(text[:40]), reward=cost, log_columns=COLUMNS, **QUICK) as run:
        assert capsys.readouterr().err.count("used 40 of 40 rows") == 1
        assert run.tell(write(text[20:][::-1], name="later.csv")) == 50
        rows = run.agent.data.all()
    assert pairs(rows) == steps((0, 89))
    assert torch.equal(rows.reward, cost(rows.obs, rows.action, rows.next_obs))


def test_simulators_are_ranked_on_history(write, capsys):
    env, text = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for row in range(300):
        if row % 100 == 0:
            obs, _ = env.reset(seed=row)
        action = env.action_space.sample()
        text.append(",".join(map(str, [START + (row + row // 100) * MINUTE, *obs, *action])))
        obs = env.step(action)[0]
    path = write(text, "Time,Cos,Sin,Speed,Torque")
    columns = {"time": "Time", "obs": ["Cos", "Sin", "Speed"], "action": "Torque"}
    simulators = {g: {"env": "Pendulum-v1", "parameters": {"g": g}} for g in (5, 10, 20)}
    ranking = mbrl_il.rank(None, simulators, logs=path, log_columns=columns, reward=cost, **QUICK)
    assert "297 steps in 3 episodes" in capsys.readouterr().err
    assert ranking[0].name == "10"  # although it pays another reward than `cost`
    assert ranking[0].score < 1e-3 * ranking[1].score


def test_a_table_is_ranked_by_the_given_reward_too(write):
    env, text = gym.make("FrozenLake-v1", is_slippery=False), []
    state, _ = env.reset(seed=0)
    for row in range(400):
        action = [2, 2, 2, 0, 0, 0, 3][row % 7]  # along the top, where there is no hole
        text.append(f"{row},{state},{action}")
        state = env.unwrapped.step(action)[0]
    lakes = {str(slips): gym.make("FrozenLake-v1", is_slippery=slips) for slips in (True, False)}
    options = {"log_columns": {"time": "t"}, "reward": lambda s, a, n: 1.0 * (n == 2)}
    ranking = mbrl_il.rank(None, lakes, logs=write(text, "t,obs,action"), out=False, **options)
    assert (ranking[0].name, ranking[0].score) == ("False", pytest.approx(0, abs=1e-3))


def test_the_command_line_takes_the_reward_by_its_path(write, tmp_path, capsys):
    text = lines(40, lambda time: f"{time:%Hh%M le %d/%m/%Y}")
    config = tmp_path / "plant.yaml"
    config.write_text(
        f"logs: {write(text[:20])}\nreward: tests.test_plant_history.cost\n"
        "log_columns: {time: Timestamp, obs: [TI 101, PI 102], action: FV 100}\n"
        "planner.iterations: 1\nlearner.updates: 1\n"
    )
    out, pattern = str(tmp_path / "run"), "%Hh%M le %d/%m/%Y"
    assert not main(["train", "--config", str(config), "--time-format", pattern, "--out", out])
    assert not main(["tell", out, str(write(text, name="all.csv"))])
    assert "Learned from 20 new steps" in capsys.readouterr().out
    assert pairs(mbrl_il.load(out).data.all()) == steps((0, 39))

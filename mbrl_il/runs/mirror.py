"""An opt-in copy of the local log on wandb. Nothing here can stop a run."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mbrl_il.runs.agent import Agent
from mbrl_il.runs.layout import AGENT
from mbrl_il.runs.metrics import Row
from mbrl_il.runs.saved_agent import pack_agent

_REGRET_KEYS = ("regret/instant", "regret/mean", "regret/bound", "certificate/regret")


class Mirror:
    """Joins the user's open wandb run, or else opens one of its own.

    `project` may be True for wandb's own choice. With None, every method does nothing.
    """

    def __init__(self, project: str | bool | None) -> None:
        self.project = project
        self.id: str | None = None  # set it before `open` to continue that run
        self._run: Any = None
        self._own = self._failed = False
        self._defined = {"real_steps"}

    def open(
        self, config: dict[str, Any], folder: Path | None = None, rows: Sequence[Row] = ()
    ) -> None:
        """`rows` are the earlier ones, which are sent if this wandb run has not had them."""
        if not self.project:
            return
        with self._guarded():
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            self._wandb, self._own = wandb, wandb.run is None
            self._run = self._start(folder, config.get("group")) if self._own else wandb.run
            if self._own:
                self._run.config.update(config, allow_val_change=True)
            else:
                self._run.config.setdefaults(config)
            unsent, self.id = () if self.id == self._run.id else rows, self._run.id
            for row in unsent:
                self.log(row)

    def log(self, row: Row) -> None:
        if self._run and not self._failed:
            with self._guarded():
                # Not `step=`, which drops rows after a resume and in a run that the user logs to.
                for key in row.keys() - self._defined:
                    self._run.define_metric(key, step_metric="real_steps")
                self._defined |= row.keys()
                self._run.log({key: value for key, value in row.items() if value is not None})

    def log_table(self, name: str, rows: Sequence[Row]) -> None:
        if self._run and rows:
            with self._guarded():
                columns: list = list(rows[0])
                cells = [[row[column] for column in columns] for row in rows]
                self._run.log({name: self._wandb.Table(columns=columns, data=cells)})

    def close(self, agent: Agent | None = None, *, failed: bool = False) -> None:
        """Add the agent and its regret chart, and finish the run if it was opened here."""
        if self._run and agent:
            with self._guarded():
                self._log_regret_chart(agent.metrics)
                self._log_agent(agent)
        if self._run and self._own:
            with self._guarded():
                self._run.finish(exit_code=int(failed))
        self._run = None

    def _start(self, folder: Path | None, group: str | None) -> Any:
        wandb, mode = self._wandb, None
        online = wandb.setup().settings.mode in ("online", "shared")
        if online and not wandb.login(prompt=False, verify=False):
            warnings.warn(
                "Not logged in to wandb, so logging offline for `wandb sync`.", stacklevel=2
            )
            mode = "offline"
        project = self.project if isinstance(self.project, str) else None
        resume = "allow" if online and not mode else None
        name = folder.name if folder else None
        return wandb.init(
            project=project,
            dir=folder,
            id=self.id,
            name=name,
            group=group,
            resume=resume,
            mode=mode,
        )

    def _log_regret_chart(self, rows: list[Row]) -> None:
        lines = {key: [row for row in rows if row.get(key) is not None] for key in _REGRET_KEYS}
        if lines := {key: points for key, points in lines.items() if points}:
            xs = [[row["real_steps"] for row in points] for points in lines.values()]
            ys = [[row[key] for row in points] for key, points in lines.items()]
            chart = self._wandb.plot.line_series(xs, ys, list(lines), "Regret", "real_steps")
            self._run.log({"regret_chart": chart})

    def _log_agent(self, agent: Agent) -> None:
        metadata = {"round": agent.round, "return": agent.score}
        artifact = self._wandb.Artifact(f"agent-{self.id}", "model", metadata=metadata)
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch) / AGENT).write_bytes(pack_agent(agent)[0])
            artifact.add_file(str(path))  # which copies it
            self._run.log_artifact(artifact)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            warnings.warn(f"wandb failed, and the run goes on without it: {error}", stacklevel=2)


def mirror_table(project: str | bool | None, name: str, rows: Sequence[Row], config: dict) -> None:
    """Log one table, such as a ranking of simulators."""
    mirror = Mirror(project)
    mirror.open(config)
    mirror.log_table(name, rows)
    mirror.close()

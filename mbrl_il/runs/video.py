"""Records an episode."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from mbrl_il.errors import InputError
from mbrl_il.runs.files import writing


class Filmed(gym.Wrapper):
    """Writes the first episode of an env that renders as `rgb_array` to an .mp4 or .gif file."""

    def __init__(self, env: gym.Env, path: Path) -> None:
        super().__init__(env)
        if path.suffix.lower() not in (".mp4", ".gif"):
            raise InputError(f"A video must end in .mp4 or .gif, not {path.name}.")
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError("The env cannot be filmed: it does not render as rgb_array.")
        rate = env.metadata.get("render_fps", 30)
        gif = path.suffix.lower() == ".gif"
        timing = (
            {"duration": 1000 / rate, "loop": 0} if gif else {"fps": rate, "macro_block_size": 2}
        )
        try:
            import imageio.v2

            with writing(path):
                self._writer = imageio.v2.get_writer(path, **timing)
        except ImportError:
            raise InputError('Videos need the video extra: pip install ".[video]".') from None
        self._path, self._episodes = path, 0

    def reset(self, **kwargs: Any) -> Any:
        self._episodes += 1
        return self._with_frame(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._with_frame(self.env.step(action))

    def finish(self) -> None:
        with writing(self._path):
            self._writer.close()

    def _with_frame(self, result: Any) -> Any:
        if self._episodes == 1:
            frame: Any = self.env.render()
            self._writer.append_data(frame)
        return result

"""`python -m gensocket.tune`: fit a few-step solver to a diffusion model."""

import hydra
from omegaconf import DictConfig

from gensocket._commands import hydra_edge
from gensocket._commands.tune import tune_config

__all__: list[str] = []


@hydra.main(config_path="pkg://gensocket.conf", config_name="tune", version_base="1.3")
def _main(config: DictConfig) -> None:
    with hydra_edge.short_errors():
        tune_config(hydra_edge.resolve(config))


if __name__ == "__main__":
    hydra_edge.run(_main, interrupted="Interrupted. No solver was written.")

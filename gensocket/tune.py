"""`python -m gensocket.tune`: fit a few-step solver to a diffusion model."""

import hydra
from omegaconf import DictConfig

from gensocket._cli import hydra_app
from gensocket._cli.tune import tune_config

__all__: list[str] = []


@hydra.main(config_path="pkg://gensocket.conf", config_name="tune", version_base="1.3")
def _main(config: DictConfig) -> None:
    with hydra_app.short_errors():
        tune_config(hydra_app.resolve(config))


if __name__ == "__main__":
    hydra_app.run(_main, interrupted="Interrupted. No solver was written.")

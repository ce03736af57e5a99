"""`python -m gensocket.train`: train a model on a stream, or a sweep of them side by side."""

import hydra
from omegaconf import DictConfig

from gensocket._cli import hydra_app
from gensocket._train.sweep import run_job

__all__: list[str] = []


@hydra.main(config_path="pkg://gensocket.conf", config_name="train", version_base="1.3")
def _main(config: DictConfig) -> float:
    return run_job(config)


if __name__ == "__main__":
    hydra_app.run(_main, interrupted="Interrupted.")

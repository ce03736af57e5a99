"""`python -m gensocket`: serve a stream."""

import hydra
from omegaconf import DictConfig

from gensocket._cli import hydra_app
from gensocket._cli.serve import serve_config


@hydra.main(config_path="pkg://gensocket.conf", config_name="config", version_base="1.3")
def _main(config: DictConfig) -> None:
    with hydra_app.short_errors():
        serve_config(hydra_app.resolve(config))


if __name__ == "__main__":
    hydra_app.run(_main)

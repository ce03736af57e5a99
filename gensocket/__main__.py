"""`python -m gensocket`: serve a stream."""

import hydra
from omegaconf import DictConfig

from gensocket._commands import hydra_edge
from gensocket._commands.serve import serve_config


@hydra.main(config_path="pkg://gensocket.conf", config_name="config", version_base="1.3")
def _main(config: DictConfig) -> None:
    with hydra_edge.short_errors():
        serve_config(hydra_edge.resolve(config))


if __name__ == "__main__":
    hydra_edge.run(_main)

from gensocket._errors import GensocketError
from gensocket.producer import Producer

__all__ = ["GensocketError", "Producer"]

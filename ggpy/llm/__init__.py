"""Language models: load one, then give it tokens or generate text.

This package builds its graphs through the public API alone. Start reading at `loading.py`.
"""

from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.loading import load
from ggpy.llm.model import Model
from ggpy.llm.registry import register
from ggpy.llm.scheduler.completion import Completion
from ggpy.llm.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "Completion",
    "Loader",
    "Model",
    "Network",
    "Sequence",
    "Tokenizer",
    "load",
    "register",
]

"""Language models on the public graph API: load one, then feed it tokens or generate text."""

from ggpy.llm.architectures import load, register
from ggpy.llm.batch import Batch
from ggpy.llm.loader import Loader
from ggpy.llm.model import Model
from ggpy.llm.network import Network
from ggpy.llm.sequence import Sequence
from ggpy.llm.tokenizer import Tokenizer

__all__ = ["Batch", "Loader", "Model", "Network", "Sequence", "Tokenizer", "load", "register"]

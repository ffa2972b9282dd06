"""Adds the fusions to vLLM's compiler, and so keeps its caches apart from those of stock vLLM."""

import os
from pathlib import Path

from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationConfig
from vllm.platforms import current_platform

from qgemm._integrations.vllm import fusions


class QgemmPass(InductorPass):
    """vLLM has room for one pass from outside, so this also runs the user's."""

    def __init__(self, users: InductorPass | None) -> None:
        self.users = users
        # A cached graph calls ops by their schemas, so it holds only for this source.
        package = Path(__file__).parents[2]
        files = sorted([*Path(__file__).parent.glob("*.py"), *package.glob("_ops/**/*.py")])
        self.source = self.hash_source(*(file.read_text("utf-8") for file in files))

    def uuid(self) -> str:
        return self.hash_source(self.source, str(self.users and self.users.uuid()))

    def __call__(self, graph: fx.Graph) -> None:
        if self.users and self.users.is_applicable_for_range(get_pass_context().compile_range):
            self.users(graph)
        fusions.fuse(graph)


def add_pass(config: CompilationConfig) -> None:
    """The pass's `uuid` goes into the key of each cache, but of a `cache_dir` that is given."""
    users = config.inductor_compile_config.get(current_platform.pass_key)
    if isinstance(users, QgemmPass):
        return
    ours = QgemmPass(users)
    config.inductor_compile_config = config.inductor_compile_config | {
        current_platform.pass_key: ours
    }
    if config.cache_dir:
        config.cache_dir = os.path.join(config.cache_dir, f"qgemm-{ours.uuid()[:10]}")

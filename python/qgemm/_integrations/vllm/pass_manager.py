"""vLLM imports this by name, if it compiles."""

from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from qgemm._integrations.vllm.compile_cache import QgemmPass


class PassManager(PostGradPassManager):
    """Looks for the plugin's pass as it compiles.

    vLLM looks as it builds the compiler, which for a transformers model is before any layer.
    """

    def configure(self, config: VllmConfig) -> None:
        super().configure(config)
        found = config.compilation_config.inductor_compile_config.get(current_platform.pass_key)
        if isinstance(found, QgemmPass):
            self.add(found)

    def add(self, pass_: InductorPass) -> None:
        if pass_ not in self.passes:
            super().add(pass_)

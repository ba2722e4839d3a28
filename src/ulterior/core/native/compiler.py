"""Numba's compiler, less the work that kernels do not need. That is about half of its time.

Numba makes machine code of every function that a kernel calls, its own `np.zeros` and `max`
included, and then throws that away: the kernel links in their LLVM code, and optimises it again.
Here only a function that Python calls is optimised, once, together with all that it links in.
"""

from functools import cached_property
from typing import Any

from llvmlite import binding as llvm
from numba import types
from numba.core import codegen, compiler, registry

from ulterior.core.resources import not_collecting

_ENTRY, _ENVIRONMENT = "_ZN7cpython", "_ZN08NumbaEnv"  # How Numba's names for those begin.


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The code of one function. With no entry from Python, it serves only for linking."""

    _final_module: Any

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith(_ENTRY):  # It only unpacks arguments, but at great length.
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the code, which is about to be copied into each caller."""
        module.data_layout = self._codegen._data_layout
        if not _has_entry(module):
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        if _has_entry(self._final_module):
            super()._optimize_final_module()
            return
        for function in self.get_defined_functions():
            if function.linkage == llvm.Linkage.external:
                function.linkage = llvm.Linkage.linkonce_odr
        self._shared_module = self._final_module
        # Numba goes on to load this library and set its environments, so those alone are left.
        names = (variable.name for variable in self._shared_module.global_variables)
        lines = (f'@"{n}" = common global ptr null' for n in names if n.startswith(_ENVIRONMENT))
        self._final_module = llvm.parse_assembly("\n".join(lines))


def _has_entry(module: Any) -> bool:
    return any(function.name.startswith(_ENTRY) for function in module.functions)


class _Flags(compiler.Flags):  # type: ignore[misc]
    """Options that are listed once. Numba compares them each time that it types an operator."""

    @cached_property
    def _listed(self) -> Any:
        return super().values()

    def values(self) -> Any:
        return self._listed


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    """Uses `_Library` for a kernel and all that it calls. Numba's lock keeps other code out."""

    def _compile_core(self) -> Any:
        self.state.flags = _Flags(self.state.flags)
        generator = self.state.targetctx.codegen()
        usual, generator._library_class = generator._library_class, _Library
        try:
            with not_collecting():
                return super()._compile_core()
        finally:
            generator._library_class = usual


class Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    """A function that is compiled on its first call with each set of types."""

    def __init__(self, function: Any, **options: Any) -> None:
        usual = {"nopython": True, "no_cfunc_wrapper": True, "no_cpython_wrapper": False}
        super().__init__(function, targetoptions=usual | options, pipeline_class=_Compiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Compile once for all constants. LLVM still sees them, wherever it inlines the call."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)


class Helper(Kernel):
    """A function for kernels to call. It gets an entry from Python only if Python calls it."""

    def __init__(self, function: Any, **options: Any) -> None:
        super().__init__(function, no_cpython_wrapper=True, **options)
        self._options = options

    @cached_property
    def _with_entry(self) -> Kernel:
        return Kernel(self.py_func, **self._options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._with_entry(*arguments, **keywords)

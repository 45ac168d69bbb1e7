"""Every use of the internals of Dynamo and Inductor."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from shardlang._torch import PACKAGE, is_own_hook, outside_the_package, without_modes


def when_dynamo_is_imported(callback: Callable[[], None]) -> None:
    """Call `callback` once `torch._dynamo` is there. Importing it takes as long as importing torch."""
    if "torch._dynamo" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _AfterImport("torch._dynamo", callback))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name, self.callback, self.searching = name, callback, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                self.callback()

        spec.loader.exec_module = exec_module
        return spec


def in_dynamo() -> bool:
    """Whether this thread is inside `torch.compile`'s compiler, rather than running what that made."""
    return torch._guards.CompileContext.try_get() is not None


class _DynamoThread(threading.local):
    describes_tensor = False  # true while Dynamo makes a fake tensor for a sharded one


DYNAMO_THREAD = _DynamoThread()


def dynamo_has_deferred_effects() -> bool:
    """Whether the traced code has changed an object that it did not make. Dynamo does that only after the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    changed = InstructionTranslator.current_tx().output.side_effects._get_modified_vars()
    return any(isinstance(found.mutation_type, AttributeMutationExisting | ValueMutationExisting) for found in changed)


def is_marked(value: Any) -> bool:
    """Whether `value` is a fake tensor of Dynamo's that stands for a sharded one."""
    return isinstance(value, FakeTensor) and "_shardlang_sharded" in vars(value)


def marked(fake: Any) -> Any:
    """`fake`, which now stands for a sharded tensor. So will the results of ops on it."""
    fake._shardlang_sharded, mode = True, fake.fake_mode
    if "dispatch" not in vars(mode):
        mode.dispatch = functools.partial(_passing_marks_on, mode.dispatch)
    return fake


def unmarked(fake: Any) -> Any:
    vars(fake).pop("_shardlang_sharded", None)
    return fake


def _passing_marks_on(dispatch: Any, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
    result, operands = dispatch(op, types, args, kwargs or {}), tree_leaves((args, kwargs))
    if any(map(is_marked, operands)):
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and not any(leaf is operand for operand in operands):
                marked(leaf)
    return result


def _around(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A function, which can also be a method, that calls `replacement` with `original` before its arguments."""
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)


@attrs.frozen(kw_only=True)
class DynamoPatches:
    """What Dynamo has to know of sharded tensors. `interop/torch_compile.py` explains the design."""

    kind: type
    """The class of sharded tensors."""
    own_names: Collection[str]
    """Their attributes that a plain tensor lacks, or that mean something else there."""
    constants: tuple[type, ...]
    """Immutable types, whose instances a graph may keep."""
    stand_in: Callable[[Any], Callable[..., Any] | None]
    """Gives what a function does to fake tensors, or None if the function cannot be a node of a graph."""
    prepare: Callable[[torch.fx.GraphModule, Any], None]
    """Given a graph with sharded values and its backend, makes the graph ready to run as it is."""
    is_tracing: Callable[[], bool]
    """Whether `jit` is tracing."""

    def install(self) -> None:
        from torch._dynamo import convert_frame, output_graph, trace_rules
        from torch._dynamo.variables import builder, builtin, tensor

        def or_else(answer: Any, applies: Callable[[Any], bool]) -> Callable[..., Any]:
            return lambda original, value, *rest: answer if applies(value) else original(value, *rest)

        getattr_name = "var_getattr" if hasattr(tensor.TensorVariable, "var_getattr") else "tp_getattro_impl"  # 2.14
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (convert_frame.CatchErrorsWrapper, "__call__", self._enter_frame),
            (output_graph.OutputGraph, "call_user_compiler", self._compile_graph),
            (builder.VariableBuilder, "_wrap", self._wrap),
            (builder, "get_specialized_props", self._properties),
            (tensor.TensorVariable, getattr_name, self._attribute),
            # Dynamo is not to simulate `__torch_function__`, since the graph runs on the real tensors.
            (builder, "infer_subclass_type", or_else(None, lambda value: isinstance(value, self.kind))),
            # It reads no attribute of a class with `__getattr__`, and would say that the user's own are missing.
            (tensor, "get_custom_getattr", or_else(None, lambda value: isinstance(value, self.kind))),
            # This makes it ask the fake tensor, and not the class, for `isinstance(x, nn.Parameter)`.
            (builtin, "is_traceable_wrapper_subclass", or_else(True, is_marked)),
        ]
        # A release that lacks one of these raises here, before anything has changed.
        ready = [(owner, name, _around(getattr(owner, name), replacement)) for owner, name, replacement in patches]
        trace_rules.SKIP_DIRS.append(PACKAGE.replace(os.sep, "/"))
        trace_rules._recompile_re()
        for owner, name, function in ready:
            setattr(owner, name, function)

    def _enter_frame(self, original: Any, wrapper: Any, frame: Any, *args: Any) -> Any:
        """Dynamo skips the package's frames, but would still compile each function that they call."""
        from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

        skip_all = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        if frame.f_code.co_filename.startswith(PACKAGE):
            return ConvertFrameReturn(skip_all)
        if self._is_sharded_optimizer(frame.f_locals.get("self")):
            return ConvertFrameReturn(skip_all, apply_to_code=False)
        result = original(wrapper, frame, *args)
        if result.guarded_code is None and self.is_tracing():
            # Under `jit`'s dispatch mode Dynamo skips code, and for good. `flex_attention` could then never run.
            result.apply_to_code = False
        return result

    def _is_sharded_optimizer(self, value: Any) -> bool:
        """Dynamo's own way with optimizers looks for gradients where PyTorch keeps them, and would find none."""
        groups = vars(value).get("param_groups", ()) if isinstance(value, torch.optim.Optimizer) else ()
        return any(isinstance(parameter, self.kind) for group in groups for parameter in group["params"])

    def _compile_graph(self, original: Any, output: Any, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        values = [node.meta.get("example_value") for part in parts for node in part.graph.nodes]
        if not any(map(is_marked, tree_leaves(values))):
            return original(output, graph, inputs)
        if output.export:
            raise NotImplementedError("torch.export cannot take sharded tensors: export the model before sharding it")
        for part in parts:
            self.prepare(part, output.compiler_fn)
            part.recompile()
        return graph.forward

    def _wrap(self, original: Any, builder: Any, value: Any) -> Any:
        """Dynamo's variable for a value that comes from outside the function."""
        from torch._dynamo.guards import GuardBuilder
        from torch._dynamo.source import AttrSource

        if isinstance(value, self.kind):
            DYNAMO_THREAD.describes_tensor = True
            try:
                variable = builder.wrap_tensor(value)
            finally:
                DYNAMO_THREAD.describes_tensor = False
            marked(variable.as_proxy().node.meta["example_value"])
            variable.class_type = type(value)
            return variable
        if self._is_sharded_optimizer(value):
            _break_graph("An optimizer of sharded parameters reads gradients that may yet have to be reduced.")
        table = next((name for name in _FORWARD_HOOKS if value is getattr(torch.nn.modules.module, name)), None)
        if table and any(map(is_own_hook, value.values())):  # those of `record` would break the graph at each module
            source = AttrSource(AttrSource(builder.tx.import_source(__name__), "USERS_HOOKS"), table)
            return type(builder)(builder.tx, source)(getattr(USERS_HOOKS, table))
        if _forbids_graph_breaks(builder.tx) and self.stand_in(value):
            builder.install_guards(GuardBuilder.ID_MATCH)
            return self._callable(builder.tx, value)
        return original(builder, value)

    def _properties(self, original: Any, variable_class: Any, tx: Any, fake: Any, *args: Any) -> Any:
        found = original(variable_class, tx, fake, *args)
        return found | {"class_type": self.kind} if is_marked(fake) else found

    def _attribute(self, original: Any, variable: Any, tx: Any, name: str) -> Any:
        from torch._dynamo.variables import GetAttrVariable

        fake = variable.as_proxy().node.meta.get("example_value")
        if not is_marked(fake) or name not in self.own_names:
            return original(variable, tx, name)
        if name in ("mesh", "spec", "sharding") and variable.source and not fake._version:
            return original(variable, tx, name)  # of an input that is not yet written to, so a guard can read it
        method = getattr(self.kind, name, None)
        if self.stand_in(method):  # Dynamo can resume after a call, and not after the lookup of a method
            bound = self._callable(tx, method, variable)
            bound.reconstruct = GetAttrVariable(variable, name).reconstruct
            return bound
        _break_graph(f"ShardedTensor.{name} needs the real tensor, which a graph does not have while it is traced.")

    def _callable(self, tx: Any, fn: Any, *bound: Any) -> Any:
        from torch._dynamo.variables import LambdaVariable

        return LambdaVariable(lambda *args, **kwargs: self._call(tx.output, fn, (*bound, *args), kwargs))

    def _call(self, output: Any, fn: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Break the graph at a call of `fn`; or, where that is an error, make the call one node."""
        from torch._dynamo.variables.builder import wrap_fx_proxy

        if not _forbids_graph_breaks(output.current_tx):
            _break_graph(f"{fn.__name__} ends a graph, so that plain tensors before and after it can be compiled.")
        stand_in: Any = self.stand_in(fn)
        arguments, tree = tree_flatten(tree_map_only(object, self._argument, (args, kwargs)))
        places = [place for place, argument in enumerate(arguments) if isinstance(argument, torch.fx.Proxy)]
        fixed = [None if place in places else argument for place, argument in enumerate(arguments)]

        def call(*values: Any) -> Any:
            given = dict(zip(places, values, strict=True))
            args, kwargs = tree_unflatten([given.get(place, value) for place, value in enumerate(fixed)], tree)
            return (stand_in if in_dynamo() else fn)(*args, **kwargs)

        proxy = output.create_proxy("call_function", call, tuple(arguments[place] for place in places), {})
        return wrap_fx_proxy(output.current_tx, proxy)

    def _argument(self, variable: Any) -> Any:
        """The value of one of Dynamo's variables, with a proxy for each tensor and symbolic size."""
        from torch._dynamo import variables

        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable | variables.SymNodeVariable):
            return variable.as_proxy()
        if isinstance(variable, variables.ListVariable):
            return list(map(self._argument, variable.items))
        if isinstance(variable, variables.TupleVariable):
            return tuple(map(self._argument, variable.items))
        if isinstance(getattr(variable, "value", None), self.constants):
            return variable.guard_as_python_constant()
        if not variable.is_python_constant():
            _break_graph(f"In a graph, shardlang takes tensors, meshes, specs and constants, and not {variable}.")
        return variable.as_python_constant()


class _UsersHooks:
    """PyTorch's tables of hooks for all modules, less shardlang's own, as attributes that a guard can read."""

    def __getattr__(self, table: str) -> dict[int, Any]:
        if table not in _FORWARD_HOOKS:
            raise AttributeError(table)
        return {key: hook for key, hook in getattr(torch.nn.modules.module, table).items() if not is_own_hook(hook)}


_FORWARD_HOOKS = ("_global_forward_pre_hooks", "_global_forward_hooks")
USERS_HOOKS = _UsersHooks()


def _forbids_graph_breaks(tx: Any) -> bool:
    return tx.output.root_tx.one_graph or tx.error_on_graph_break


def _break_graph(reason: str) -> NoReturn:
    from torch._dynamo.exc import unimplemented

    hints = ["Move it out of the compiled function, or drop fullgraph=True."]
    unimplemented(gb_type="shardlang runs this outside the graph", context="", explanation=reason, hints=hints)


def checkpoint_context(graph: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` of the checkpoint whose body Dynamo traced, as a keyword argument, if it was given one."""
    return {"context_fn": graph.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in graph.meta else {}


def compiled_by(backend: Any, fn: Any) -> Callable[..., Any]:
    """`fn` as one graph for the backend that Dynamo was given, with no limit on how many shapes it may meet."""
    from torch._dynamo.utils import disable_cache_limit

    if getattr(backend, "__name__", "") == "eager":
        return fn
    return disable_cache_limit()(torch.compile(outside_the_package(fn), backend=backend, fullgraph=True, dynamic=False))


def inductor(graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> Callable[[list[Any]], Any]:
    """`graph` as a function of a list. It empties the list, and frees each operand after its last use.

    No guard checks the operands. They must have the examples' shapes, strides and dtypes, and one that is written to
    must overlap no other.
    """
    from torch._dynamo.utils import GmWrapper
    from torch._inductor import compile
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def in_own_memory(example: torch.Tensor) -> torch.Tensor:
        fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
        torch._C._set_conj(fake, example.is_conj())
        torch._C._set_neg(fake, example.is_neg())
        return fake

    takes_a_list: Any = GmWrapper(graph, tuple)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with without_modes(), torch.inference_mode(False), torch.no_grad():
        with mode:
            fakes: Any = list(map(in_own_memory, examples))
        with torch._guards.tracing(torch._guards.TracingContext(mode)):  # Inductor's cache on disk needs it
            return compile(takes_a_list, fakes)

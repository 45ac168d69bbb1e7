"""Where in the user's model an op runs. A backward op belongs to the forward op that it differentiates."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shardlang import _torch
from shardlang.core.errors import user_line
from shardlang.graph.program import Scope
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.sharded import ShardedTensor


class Scopes:
    """Follows the modules that are called, while `following`."""

    def __init__(self) -> None:
        self.names: weakref.WeakKeyDictionary[LocalShards, str] = weakref.WeakKeyDictionary()  # of parameters
        self.forced: Scope | None = None  # set while a traced op is replayed
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._stack: list[str] = []
        self._forward: dict[int, Scope] = {}  # by the number of autograd's node
        # A reentrant checkpoint makes nodes during one backward pass, and runs them in another. On a GPU it does so
        # on backward's thread, whose numbers may be those of other nodes.
        self._recomputed: dict[int, tuple[int, Scope]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def here(self) -> Scope:
        if self.forced is not None:
            return self.forced
        node = _torch.backward_node()
        if node is not None and not self._stack:
            return (self._made_by(_torch.node_number(node)) or Scope(line=user_line()))._replace(backward=True)
        scope = Scope(self._stack[-1] if self._stack else "", user_line(), node is not None)
        number = _torch.next_node_number() - 1
        if node is None:
            self._recomputed.clear()
            self._forward.setdefault(number, scope)
        elif torch.is_grad_enabled():
            self._recomputed.setdefault(number, (_torch.backward_id(), scope))
        return scope

    def _made_by(self, number: int) -> Scope | None:
        made_in, scope = self._recomputed.get(number, (None, None))
        return scope if scope and made_in != _torch.backward_id() else self._forward.get(number)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module not in self._paths:
            prefix = self._stack[-1] if self._stack else ""
            for path, inner in module.named_modules(prefix=prefix):
                self._paths.setdefault(inner, path)
            for name, parameter in module.named_parameters(prefix):
                if isinstance(parameter, ShardedTensor):
                    self.names.setdefault(parameter._local, name)
        # A module that several layers share counts toward the one that calls it.
        path, caller = self._paths[module], self._stack[-1] if self._stack else ""
        self._stack.append(path if not caller or path.startswith(f"{caller}.") else caller)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._stack:
            self._stack.pop()

"""Attention kernels take their lengths from the host. In a graph, each is issued again for every replay."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: The op that gives each kernel its workspace in a graph.
WORKSPACE = {
    "npu_fused_infer_attention_score": "_npu_fused_infer_attention_score_get_max_workspace",
    "npu_fused_infer_attention_score_v2": "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_paged_attention": "_npu_paged_attention_get_workspace",
}
#: Prepares a kernel for these lengths, and gives its launch.
Issue = Callable[[list[int]], Callable[[], Any]]


@dataclass
class Task:
    """One attention kernel in a graph, which waits for `event` before it runs."""

    seq_lens: Tensor
    issue: Issue
    event: Any
    handle: Any
    launch: Callable[[], Any]  #: The latest. It holds the workspace.

    def update(self, runtime: Any, stream: Any, lengths: list[int]) -> None:
        self.launch = self.issue(lengths)
        runtime.graph_task_update_begin(stream, self.handle)
        try:
            self.launch()
        finally:
            runtime.graph_task_update_end(stream)


@dataclass
class HostSide:
    """What the host keeps of one graph."""

    runtime: Any
    #: What the warm-up read back, in order. The capture can read nothing, and takes these.
    reads: list[Any] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)

    @property
    def is_capturing(self) -> bool:
        return bool(self.runtime.is_current_stream_capturing())

    def read(self, t: Tensor) -> Any:
        if self.is_capturing:
            return self.reads.pop(0)
        self.reads.append(t.tolist())
        return self.reads[-1]

    def add(self, seq_lens: Tensor, lengths: list[int], issue: Issue) -> None:
        """`seq_lens` has to be an input of the graph, since it is read before each replay."""
        launch = issue(lengths)
        stream = self.runtime.current_stream()
        event = self.runtime.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        self.runtime.graph_task_group_begin(stream)
        try:
            launch()
        finally:
            handle = self.runtime.graph_task_group_end(stream)
        self.tasks.append(Task(seq_lens, issue, event, handle, launch))

    def replay(self, start: Callable[[], Any], stream: Any) -> Any:
        """In the engine's order: the graph starts, and `stream` then hands each kernel its lengths."""
        # No kernel may be changed while the last replay still runs.
        self.runtime.current_stream().synchronize()
        lengths = [task.seq_lens.tolist() for task in self.tasks]
        outputs = start()
        waiting = self.tasks.copy()
        with self.runtime.stream(stream):
            try:
                for task, own in zip(self.tasks, lengths, strict=True):
                    task.update(self.runtime, stream, own)
                    waiting.pop(0).event.record(stream)
            finally:
                # After an error the graph would wait for ever.
                for task in waiting:
                    task.event.record(stream)
        return outputs


def infer_issue(ops: Any, op: str, lengths_as: str, out: Tensor, *args: Tensor, **options: Any) -> Issue:
    """One workspace serves every length."""
    workspace = getattr(ops, WORKSPACE[op])(*args, **options)
    launch = partial(getattr(ops, op).out, *args, workspace=workspace, out=[out, out.new_empty(1)], **options)
    return lambda lengths: partial(launch, **{lengths_as: lengths})


def atb_issue(ops: Any, **options: Any) -> Issue:
    """This kernel's workspace depends on the lengths."""

    def issue(lengths: list[int]) -> Callable[[], Any]:
        given = options | {"context_lens": torch.tensor(lengths, dtype=torch.int32)}
        return partial(ops._npu_paged_attention, workspace=ops._npu_paged_attention_get_workspace(**given), **given)

    return issue

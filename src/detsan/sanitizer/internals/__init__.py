"""Every use of torch's private API.

A hook raises `Unavailable` if this version of torch lacks what it needs. The session then reports
what is not checked, and continues.
"""

from detsan.sanitizer.internals.autograd import (
    in_backward,
    in_builtin_gradient,
    need_node_shapes,
    newest_node_number,
    node_number,
    running_node,
    saved_by,
    shape_of,
)
from detsan.sanitizer.internals.collectives import (
    as_if_alone,
    collective_counters,
    collective_history,
    group_members,
    job_name,
    world_size,
)
from detsan.sanitizer.internals.common import Arguments, Node, Operator, Unavailable
from detsan.sanitizer.internals.compiler import (
    has_compiled_code,
    hide_from_compiler,
    is_compiled,
    is_compiling,
    is_tracing,
    uncompiled,
)
from detsan.sanitizer.internals.dispatcher import (
    After,
    Before,
    Kernels,
    OperatorMode,
    extension_namespaces,
    find_operator,
    is_view,
    operator_name,
    written_arguments,
)
from detsan.sanitizer.internals.loaders import (
    LoaderListener,
    loader_like,
    task_being_sent,
    task_is_finished,
    tasks_in_flight,
    watch_loaders,
)
from detsan.sanitizer.internals.tensors import (
    has_values,
    is_alias,
    local_values,
    norms,
    storage_key,
    version_of,
)
from detsan.sanitizer.internals.training import (
    autocast_state,
    drop_output_hooks,
    has_input_hooks,
    optimizer_hooks,
    replace_submodules,
    skips_bad_steps,
    wrap_module_calls,
)

__all__ = [
    "After",
    "Arguments",
    "Before",
    "Kernels",
    "LoaderListener",
    "Node",
    "Operator",
    "OperatorMode",
    "Unavailable",
    "as_if_alone",
    "autocast_state",
    "collective_counters",
    "collective_history",
    "drop_output_hooks",
    "extension_namespaces",
    "find_operator",
    "group_members",
    "has_compiled_code",
    "has_input_hooks",
    "has_values",
    "hide_from_compiler",
    "in_backward",
    "in_builtin_gradient",
    "is_alias",
    "is_compiled",
    "is_compiling",
    "is_tracing",
    "is_view",
    "job_name",
    "loader_like",
    "local_values",
    "need_node_shapes",
    "newest_node_number",
    "node_number",
    "norms",
    "operator_name",
    "optimizer_hooks",
    "replace_submodules",
    "running_node",
    "saved_by",
    "shape_of",
    "skips_bad_steps",
    "storage_key",
    "task_being_sent",
    "task_is_finished",
    "tasks_in_flight",
    "uncompiled",
    "version_of",
    "watch_loaders",
    "world_size",
    "wrap_module_calls",
    "written_arguments",
]

"""Columns that a function uses as indices. JAX clamps an index that is out of range, so the data must be checked."""

from collections.abc import Iterator, Mapping

from jaxlik.engine.trace.program import Node, Program

_RESHAPING = ("convert_element_type", "broadcast_in_dim", "concatenate", "reshape", "squeeze")


def index_ranges(program: Program, columns: Mapping[int, str]) -> dict[str, tuple[int, int]]:
    """The least and greatest valid value of each column that is an index, as in `effect[g]` or `effect[g - 1]`."""
    makers = {value: node for node in program.nodes for value in node.outputs}
    ranges: dict[str, tuple[int, int]] = {}

    def added(node: Node | None) -> int | None:
        """The whole constant that a node adds to its first operand."""
        if node is None or node.name not in ("add", "sub") or node.inputs[1] not in program.constants:
            return None
        constant = program.constants[node.inputs[1]]
        if constant.ndim or constant.dtype.kind != "i":
            return None
        return int(constant) * (1 if node.name == "add" else -1)

    def origins(value: int) -> Iterator[int]:
        if value in makers and makers[value].name in _RESHAPING:
            yield from (origin for one in makers[value].inputs for origin in origins(one))
        else:
            yield value

    for node in program.nodes:
        is_clamped = node.name == "dynamic_slice" or (
            node.name == "gather" and node.params["mode"].name == "PROMISE_IN_BOUNDS"
        )
        for index in (origin for one in node.inputs[1:] if is_clamped for origin in origins(one)):
            # Indexing wraps negative values with `where(g < 0, g + size, g)`, which shows the size.
            wrap = makers.get(index)
            if wrap is None or wrap.name != "select_n" or wrap.inputs[0] not in makers:
                continue
            if makers[wrap.inputs[0]].name != "lt" or not (size := added(makers.get(wrap.inputs[2]))):
                continue
            for value in origins(wrap.inputs[1]):
                shift = added(makers.get(value))
                name = columns.get(value if shift is None else makers[value].inputs[0])
                if name is not None:
                    low, high = -size - (shift or 0), size - 1 - (shift or 0)
                    others = ranges.get(name, (low, high))
                    ranges[name] = max(low, others[0]), min(high, others[1])
    return ranges

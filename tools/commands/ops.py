from opwright.tools import console, options


def main(json: options.Json = False, ops: options.Ops = None) -> None:
    """List the custom ops."""
    from opwright.ops import catalog

    rows = [
        {
            "op": op.qualified_name,
            "inputs": ", ".join(each.name + "?" * each.optional for each in op.inputs),
            "kernel": "compiled" if op.cpu else "NumPy",
            "decomposes": "yes" if op.decompose else "no",
        }
        for op in catalog.all_ops()
    ]
    if json:
        console.print_json(rows)
    else:
        console.print_table(
            ("Op", "Inputs", "Kernel", "Decomposes"), [[*row.values()] for row in rows]
        )

from opwright.tools import console, options


def main(json: options.Json = False, ops: options.Ops = None) -> None:
    """List the rewrite rules."""
    from opwright.rewrites.engine.discovery import all_rules
    from opwright.rewrites.passes import GRAPH_PASSES

    rows = [
        {"rule": rule.name, "stage": rule.stage.value, "summary": rule.summary}
        for rule in all_rules()
    ]
    rows += [{"rule": each.name, "stage": "pass", "summary": each.summary} for each in GRAPH_PASSES]
    if json:
        console.print_json(rows)
    else:
        console.print_table(("Rule", "Stage", "What it does"), [[*row.values()] for row in rows])

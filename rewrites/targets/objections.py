"""An objection to a node is its reason, as text. These kinds are treated differently."""


class Invalid(str):
    """The node contradicts ONNX or its own file. It has no meaning for a rule to keep."""


class Futile(str):
    """Rules were tried on the node, and what they wrote did not run there either."""


class WrongResult(str):
    """The node runs, but not as ONNX defines it. If no rule mends that, it is only a warning."""


class Unavoidable(WrongResult):
    """Whatever a rule wrote in its place would be as wrong."""

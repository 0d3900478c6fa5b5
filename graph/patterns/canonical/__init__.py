"""Operations that exporters spell in many ways, each read as one canonical node.

Only patterns see that node. The graph keeps its own spelling until a rule replaces it, so the
opset stays as it is, and a runtime can still fuse the spellings that it knows.
"""

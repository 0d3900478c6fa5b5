from opwright.models.timing import Contender, duration, race

__all__ = ["Contender", "duration", "race"]

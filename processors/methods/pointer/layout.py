"""The pointer head's two layouts. Both show the markers to the backbone."""

from ...encoding.layout import Layout


class Sequential(Layout):
    """Each option sees the options before it."""


class Isolated(Layout):
    """Options see neither each other nor their order."""

    isolates_options = True

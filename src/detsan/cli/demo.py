"""`detsan demo`."""


def demo() -> None:
    """Catch two bugs and train a detector, on generated data.

    It needs no network, takes about two minutes, and writes a new folder in the current one.
    """
    from detsan.api import demo as api

    api.demo()

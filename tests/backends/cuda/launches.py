"""Reading what the `launched` fixture has recorded."""


def names(launched):
    return [launch.code.name for launch in launched]

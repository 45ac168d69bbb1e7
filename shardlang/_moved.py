"""x"""


def install() -> None: ...

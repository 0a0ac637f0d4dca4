"""Lightning comes in two namespaces, neither of which accepts the other's classes. We serve both."""

FIRST, SECOND = "lightning.pytorch", "pytorch_lightning"
OUR_PACKAGE = {FIRST: "lightning_dp", SECOND: "lightning_dp.pl"}


def lightning_base(cls: object) -> type | None:
    """The `LightningModule` of either namespace from which `cls` derives."""
    homes = (f"{FIRST}.core.module", f"{SECOND}.core.module")
    return next((base for base in getattr(cls, "__mro__", ()) if base.__module__ in homes), None)


def namespace_of(cls: object) -> str:
    base = lightning_base(cls)
    return SECOND if base is not None and base.__module__.startswith(SECOND) else FIRST

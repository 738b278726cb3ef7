"""Find the files that an adapter uses, so that a repro folder can carry them."""

import os
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from backends import registry
from conformance.device.watched import Watched

OUR_PACKAGES = {"backends", "conformance", "markers", "reports"}
SITE_FOLDERS = ("site-packages", "dist-packages")


def adapter_files(backend: Watched) -> list[tuple[Path, Path]]:
    """What this process has loaded that is neither the suite's nor the vendor's stack: each root, and a file below it.

    That is the adapter's own package, any module that no installed distribution has, and native libraries beside them.
    """
    adapter = type(backend.raw)
    own = {package_of(cls.__module__) for cls in adapter.__mro__ if cls not in registry.inherited(adapter)}
    never = {*sys.stdlib_module_names, *OUR_PACKAGES, *map(package_of, backend.plugins), "sitecustomize"}
    installed = packages_distributions()
    found = []
    for name, module in list(sys.modules.items()):
        package = package_of(name)
        place = None if package in never else place_of(name, module)
        if place is None:
            continue
        root = place[0]
        is_the_stacks = package in installed or root.name in SITE_FOLDERS or root == Path(os.__file__).parent
        if package in own or not is_the_stacks:
            found.append(place)
    return list(dict.fromkeys(found + libraries_beside(found)))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def place_of(name: str, module: object) -> tuple[Path, Path] | None:
    """The root that a module was imported from, and its file. None for one that is built in, made up or an alias."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not file or not Path(file).is_file():
        return None
    path, parts = Path(file).absolute(), name.split(".")
    location = path.parent if path.stem == "__init__" else path.with_name(package_of(path.name))
    if list(location.parts[-len(parts) :]) != parts:
        return None
    return location.parents[len(parts) - 1], path


def libraries_beside(modules: list[tuple[Path, Path]]) -> list[tuple[Path, Path]]:
    """The mapped files in a module's folder, or one folder below it."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in lines if ".so" in line}
    return [
        (root, library)
        for root, module in modules
        for library in sorted(mapped)
        if module.parent in library.parents[:2] and module.parent.name not in SITE_FOLDERS
    ]

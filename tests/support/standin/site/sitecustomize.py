"""Adds the stand-in device to torch when an interpreter imports it."""

import importlib.machinery
import sys


class _Finder:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_with_device(module):
                import standin_torch

                del spec.loader.exec_module
                standin_torch.load(spec.submodule_search_locations[0])
                execute(module)
                standin_torch.install(module)

            spec.loader.exec_module = execute_with_device
        return spec


sys.meta_path.insert(0, _Finder())

"""Halves the time that Triton's interpreter takes, in the process that runs it."""


def patch_once_a_launch():
    """The interpreter patches all of Triton's language at every call of a device function, where once a module does."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()  # The last launch undid its patches.
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh

"""An extension of Griffe, the source reader of mkdocstrings, for what the source does not show."""

import inspect

import griffe

# `takes_options` replaces this in a class's docstring when the class is imported.
OPTIONS_PLACEHOLDER = "{options}"


class CompleteDocstrings(griffe.Extension):
    """Makes the API reference show what `help()` shows."""

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Completes a class, once the whole package has been read."""
        if cls.docstring and OPTIONS_PLACEHOLDER in cls.docstring.value:
            spell_out_options(cls)
        inherit_docstrings(cls)


def spell_out_options(cls: griffe.Class) -> None:
    """Takes the docstring and the constructor's parameters from the imported class."""
    imported = griffe.dynamic_import(cls.path)
    cls.docstring.value = inspect.getdoc(imported)

    constructor = cls["__init__"]
    written = {parameter.name: parameter for parameter in constructor.parameters}
    parameters = []
    for name, parameter in inspect.signature(imported.__init__).parameters.items():
        option = griffe.Parameter(
            name, kind=griffe.ParameterKind.keyword_only, default=repr(parameter.default)
        )
        parameters.append(written.get(name, option))
    constructor.parameters = griffe.Parameters(*parameters)


def inherit_docstrings(cls: griffe.Class) -> None:
    """Gives each override that has no docstring the one from its nearest base class."""
    for base in cls.mro():
        for name, member in cls.members.items():
            if not member.is_alias and member.docstring is None and name in base.members:
                member.docstring = base.members[name].docstring

"""Checks that the papers of a made-up package and of the real one share."""

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator


def schema_error(bom_text):
    """By the official schema, which CycloneDX's own library carries."""
    return JsonStrictValidator(SchemaVersion.V1_6).validate_str(bom_text)

"""Schemas that are within the limits, and hard on llguidance."""

SLOW_TO_COMPILE = {
    "type": "object",
    "properties": {f"key {number}": {"type": "string", "maxLength": number} for number in range(2048)},
}


def chain_of_references(length):
    """It admits only `true`."""
    groups = {str(group): {"$defs": {}} for group in range(length // 1000 + 1)}

    def reference(number):
        return {"$ref": f"#/$defs/{number // 1000}/$defs/{number}"}

    for number in range(length + 1):
        link = reference(number + 1) if number < length else {"const": True}
        groups[str(number // 1000)]["$defs"][str(number)] = link
    return reference(0) | {"$defs": groups}

"""Short ways to write the parts of a chat."""


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, arguments="{}", name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*each, content=None, **more):
    return say("assistant", content, tool_calls=list(each), **more)


def result(id, content):
    return say("tool", content, tool_call_id=id)


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}

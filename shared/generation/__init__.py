"""The core under every front door: it plans a request into a task, and generates the task's events.

task = await planner.plan(request)
async for event in generator.generate(task):
    ...
"""

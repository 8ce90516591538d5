"""Conversations: tools and history on the way into a template, reasoning and tool calls on the way out."""

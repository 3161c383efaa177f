"""The evidence behind a verdict, and the rules that weigh it. docs/verdict.md describes both."""

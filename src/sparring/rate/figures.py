from sparring.stats import Figure, Span, paired, pass_hat, student, wilson

__all__ = ["Figure", "Span", "paired", "pass_hat", "student", "wilson"]

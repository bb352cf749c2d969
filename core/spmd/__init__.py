"""SPMD rules, and the solver that turns a rule and the operands' layouts into the layouts that a kernel runs on."""

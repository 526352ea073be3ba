"""The mathematics of PMF-CL: quadratics in square-root form, and trade-offs between them."""

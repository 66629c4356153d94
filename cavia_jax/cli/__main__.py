from cavia_jax.cli import main

main()

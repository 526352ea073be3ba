from sumfit.cli import main

main()

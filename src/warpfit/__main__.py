from warpfit.cli import main

main()

from nearfit.cli.main import main

main()

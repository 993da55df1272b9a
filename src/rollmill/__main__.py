from rollmill.cli.app import main

main()

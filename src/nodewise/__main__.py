from nodewise.cli.app import main

main()

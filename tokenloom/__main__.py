from tokenloom.cli.main import main

main()

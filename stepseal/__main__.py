from stepseal.cli.main import main

main()

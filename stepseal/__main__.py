from stepseal.cli.entry import main

main()

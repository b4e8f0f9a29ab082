from dlscratch.cli._main import main

main()

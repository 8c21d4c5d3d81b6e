from chipnode.cli.commands import main

main()

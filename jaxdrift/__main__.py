from jaxdrift._cli.app import main

main()

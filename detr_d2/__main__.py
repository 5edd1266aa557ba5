from detr_d2.cli.main import main

if __name__ == "__main__":
    main()

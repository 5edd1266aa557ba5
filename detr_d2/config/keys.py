"""Every key that this package adds to Detectron2's config."""

from detectron2.config import CfgNode, get_cfg

from detr_d2.config.assignments import set_default_values, set_explicit_keys
from detr_d2.config.layers import flatten
from detr_d2.device import choose_device


def default_config() -> CfgNode:
    """What our programs start from, before any file."""
    cfg = get_cfg()
    _add_all_keys(cfg)
    cfg.MODEL.DEVICE = choose_device("auto")
    cfg.SOLVER.AMP.ENABLED = True
    cfg.DATALOADER.NUM_WORKERS = -1  # chooses by device and cores
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # images without objects teach the background
    set_explicit_keys(cfg, ())
    return cfg


def add_detr_config(cfg: CfgNode) -> None:
    """Add this package's keys to a Detectron2 config, in place. Its own keep their values.

    From this call on, `cfg` records assignments, and the recipe changes no assigned value.
    """
    defaults = get_cfg()
    _add_all_keys(defaults)
    _add_all_keys(cfg)
    set_default_values(cfg, dict(flatten(defaults)))


def _add_all_keys(cfg: CfgNode) -> None:
    cfg.USER_KEYS = ()  # not for files: the keys with explicit values, set by `with_user_keys`
    cfg.RESOLVED = False  # not for files: whether the recipe has filled in the rest
    _add_model_keys(cfg.MODEL)
    _add_solver_keys(cfg.SOLVER)
    _add_data_keys(cfg)
    _add_test_keys(cfg.TEST)
    _add_simclr_keys(cfg)


def _add_model_keys(model: CfgNode) -> None:
    model.BASE_WEIGHTS = ""  # fills whatever MODEL.WEIGHTS does not hold
    model.PANOPTIC_ON = False  # predict stuff and things; implies MODEL.MASK_ON
    model.MASK_THRESHOLD = 0.5  # probability above which a pixel belongs to a mask
    model.MAX_POOL_KERNEL = 0  # larger max-pools become chains of this size; 0 leaves them
    model.COMPILE = False  # torch.compile DETR's transformer or SimCLR's backbone for training
    model.CUDA_GRAPHS = False  # replay DETR as CUDA graphs in training and in `Predictor`

    detr = model.DETR = CfgNode()
    detr.NUM_CLASSES = 0  # 0 takes it from the data; another number must agree with the data
    detr.STUFF_CLASSES = ()  # indices of the classes that are not things; taken from the data
    detr.FROZEN_WEIGHTS = ""  # load this box detector, freeze it, and train only the mask head
    detr.IN_FEATURE = ""  # backbone output that the encoder reads; "" is the last
    detr.HIDDEN_DIM = 256  # width of the transformer
    detr.NHEADS = 8  # attention heads
    detr.DIM_FEEDFORWARD = 2048  # width of the feed-forward blocks
    detr.ENC_LAYERS = 6  # encoder depth
    detr.DEC_LAYERS = 6  # decoder depth
    detr.RESNET_BLOCKS = ()  # of res2 to res5, if fewer than MODEL.RESNETS.DEPTH has
    detr.PRUNE_WEIGHTS = False  # drop the weights' blocks and decoder layers that do not fit
    detr.PRE_NORM = False  # normalise before each block, not after it
    detr.DROPOUT = 0.1  # in attention, feed-forward blocks and residual branches
    detr.POSITION_EMBEDDING = "sine"  # sine or learned
    detr.NUM_OBJECT_QUERIES = 100  # the most objects that one image can yield
    detr.GROW_QUERIES = False  # add queries for crowded images; must be explicit if their count is
    detr.AUTO_DC5 = False  # dilate res5 where objects are small and images are too
    detr.REGION_HEAD = False  # also classify each box by the backbone's features inside it
    detr.NOVELTY_FILTER = False  # lower the scores of boxes that are unlike every labelled object
    detr.BOX_REFINER = False  # move each box's sides by the backbone's finer features around it
    detr.PROJECTION_DIM = 0  # of a distilled backbone; taken from its file, unless you give 0
    detr.QUERY_HEADS = ()  # names of further heads, from QUERY_HEAD_REGISTRY
    detr.CLASS_LOSS = "softmax"  # softmax (the paper's) or iou_aware (scores estimate box quality)
    detr.NO_OBJECT_WEIGHT = 0.1  # softmax loss: weight of the queries that match nothing
    detr.CLASS_WEIGHT = 1.0  # class term, in the loss and in matching
    detr.L1_WEIGHT = 5.0  # box L1 term, in the loss and in matching
    detr.GIOU_WEIGHT = 2.0  # box GIoU term, in the loss and in matching
    detr.FOCAL_WEIGHT = 1.0  # mask focal loss
    detr.DICE_WEIGHT = 1.0  # mask dice loss
    detr.CROP_MASK_HEAD = False  # draw masks inside their boxes, in place of the paper's head
    detr.MASK_BOX_PRIOR = False  # show the paper's head each query's box, so that it learns sooner
    detr.DEEP_SUPERVISION = True  # apply the set loss to every decoder layer
    detr.CROWD_SIZE = 0  # with more objects, all layers take the last one's matches; 0 is never
    detr.FOLLOW_TASK = False  # MASK_ON and PANOPTIC_ON bring their fine-tuning config's settings
    detr.SCORE_THRESHOLD = 0.0  # evaluation drops detections below it, before computing masks
    detr.PANOPTIC_THRESHOLD = 0.85  # score that a query needs to claim pixels
    detr.PANOPTIC_MIN_AREA = 5  # smaller segments, in pixels, go to their neighbours

    teacher = model.TEACHER = CfgNode()
    teacher.WEIGHTS = ""  # a DINOv2 as hf://owner/model or a folder; "" is no teacher
    teacher.INPUT_SIZE = 0  # side of the square that it sees; 0 follows the test size, up to 448
    teacher.KEEP = False  # make it a part of DETR, to name the boxes in prediction too
    teacher.ARCHITECTURE = ""  # not for files: its config.json, so that a checkpoint is whole

    erasing = model.FEATURE_ERASING = CfgNode()
    erasing.PROB = 0.0  # share of training batches that lose one rectangle of their features
    erasing.SIZE = (0.3, 0.3)  # its height and width, as shares of the feature map


def _add_solver_keys(solver: CfgNode) -> None:
    solver.OPTIMIZER = "SGD"  # SGD, ADAMW or LARS
    solver.BACKBONE_MULTIPLIER = 1.0  # rate of the backbone, relative to BASE_LR
    solver.CLASS_HEAD_MULTIPLIER = 1.0  # rate of DETR's class head, relative to BASE_LR
    solver.BOX_REFINER_MULTIPLIER = 1.0  # rate of DETR's box refiner, relative to BASE_LR
    solver.MASK_HEAD_MULTIPLIER = 1.0  # rate of DETR's mask head, relative to BASE_LR
    solver.MAX_IMS_PER_BATCH = 0  # on a GPU, an IMS_PER_BATCH of 0 grows from 4 up to this
    solver.EPOCHS = 0.0  # with MAX_ITER 0, passes over the data that set the length
    solver.ITER_RANGE = (1, 10**9)  # bounds on a length set by the recipe's EPOCHS
    solver.WARMUP_FRACTION = 0.1  # unless WARMUP_ITERS is set: this share, and at most 1,000 steps
    solver.ACCUMULATE = 1  # split each batch into this many passes, to save memory
    solver.AMP.PRECISION = "auto"  # with AMP.ENABLED: auto, bf16, fp16 or fp32
    solver.EMA_DECAY = 0.0  # evaluate and save a moving average of the weights; 0 is off
    solver.CHECKPOINT_MINUTES = 3.0  # save at least this often; 0 leaves it to CHECKPOINT_PERIOD
    solver.KEEP_CHECKPOINTS = 2  # how many resumable checkpoints stay on disk
    solver.PATIENCE = 0  # stop after this many evaluations without a new best; 0 is off
    solver.MAX_BAD_STEPS = 5  # this many non-finite steps in a row stop the run

    subset = solver.SUBSET_WARMUP = CfgNode()
    subset.LENGTH = 0.0  # share of the run that sees only the subset; 0 is off
    subset.FRACTION = 0.1  # share of the images in the subset
    subset.IMS_PER_BATCH = 0  # batch size meanwhile; 0 is half of SOLVER.IMS_PER_BATCH

    watch = solver.LOSS_WATCH = CfgNode()
    watch.ENABLED = False  # rank suspected label errors, and react to a lasting rise of the loss
    watch.WINDOW = 20  # steps over which the level of the loss is taken
    watch.RISE = 1.5  # a level this many times the earlier one is a lasting rise
    watch.LR_FACTOR = 0.3  # the rate is multiplied by this until the loss is back


def _add_data_keys(cfg: CfgNode) -> None:
    cfg.DATASETS.SOURCES = ()  # what --data names: folders or files to find the splits in
    cfg.DATASETS.RESERVED = ()  # the test split that --data found, which training keeps clear of
    cfg.DATASETS.UNLABELED = ()  # folders of images for SimCLR or for self-training
    cfg.DATASETS.NEGATIVES = ()  # what --negatives names: folders of photos that hold no object
    cfg.DATASETS.KEEP_CLASSES = ()  # names of the only classes to use, after renaming; empty is all
    cfg.DATASETS.RENAME_CLASSES = ()  # "old=new" for each; classes that get one name are merged

    inputs = cfg.INPUT
    # The values that are black and white in images of more than 8 bits. Empty finds them from the
    # training images, and (0, 0) is the full range of each file's type.
    inputs.PIXEL_RANGE = ()
    inputs.AUTO_SIZE = False  # choose the sizes that are not given from the objects' sizes
    inputs.CROP.PROB = 0.5  # share of batches that are cropped, with CROP.ENABLED
    inputs.CROP.RESIZE_FIRST = (400, 500, 600)  # short sides from which absolute crops are taken

    tiles = inputs.TILES = CfgNode()
    # In pixels of the photo or, up to 1, as a share of its short side. The sizes above are then a
    # tile's. 0 is no tiles, and -1 leaves it to AUTO_SIZE.
    tiles.SIDE = -1.0
    tiles.OVERLAP = -1.0  # of neighbours in prediction, as a share of the side; -1 is automatic
    # Fraction of training batches. With 0, prediction omits them too. -1 is automatic.
    tiles.WHOLE_IMAGES = -1.0

    inputs.MOSAIC = CfgNode()
    inputs.MOSAIC.PROB = 0.0  # share of training images that are made of pieces of four
    inputs.MOSAIC.SCALE = (0.25, 0.8)  # of the pieces, relative to the training size
    inputs.MOSAIC.LENGTH = 0.8  # share of the run that has mosaics

    inputs.ROTATION = CfgNode()
    inputs.ROTATION.PROB = 0.0  # share of training images that are rotated
    inputs.ROTATION.DEGREES = 10.0  # the largest angle, either way

    inputs.NOISE = CfgNode()
    inputs.NOISE.PROB = 0.0  # share of training images that get noise
    inputs.NOISE.GAUSSIAN_STD = 25.0  # the largest standard deviation, in grey levels
    inputs.NOISE.SALT_PEPPER = 0.03  # the largest share of pixels turned black or white

    canny = inputs.CANNY = CfgNode()
    canny.LENGTH = 0.0  # share of the run in which edges are stressed; 0 is off
    canny.MODE = "darken"  # darken or contrast
    canny.ALPHA = 0.5  # strength, from 0 to 1
    canny.THRESHOLDS = ()  # Canny's (low, high); empty finds them from the training images
    canny.BATCHES = 0  # confine the phase to this many batches, repeated; 0 uses all images

    self_training = cfg.SELF_TRAINING = CfgNode()
    # START and SHARE: -1 is 0.3 and 0.8, adjusted to the run's length and the image counts.
    self_training.START = -1.0  # share of the run after which unlabeled images join in
    self_training.END = 0.85  # and after which they leave, so that true labels settle the boxes
    self_training.SHARE = -1.0  # share of the steps in between that are of unlabeled images
    self_training.ROUND_IMAGES = 4096  # after at most this many of them, the model labels afresh
    self_training.THRESHOLD = 0.1  # no box with a lower score, summed over the classes, is a label


def _add_test_keys(test: CfgNode) -> None:
    test.EVALUATIONS = 0  # with EVAL_PERIOD 0, evaluate this many times; -1 is up to 4
    test.PRECISION = ""  # fp32, bf16, fp16 or auto (the fastest); "" is as DETR was trained
    test.IMS_PER_BATCH = 0  # per process; 0 chooses by device and image size
    test.SCORE_SEEN_IMAGES = False  # also score images that were trained on, to test overfitting
    test.LOSS_IMAGES = 32  # validation loss is taken on this many images; 0 is off

    nms = test.CENTER_NMS = CfgNode()
    nms.ENABLED = False  # suppress a box only if it overlaps a better one with a near centre
    nms.IOU = 0.5  # overlap above which a box may be suppressed
    nms.DISTANCE = 0.1  # centres are near below this share of the enclosing box's diagonal


def _add_simclr_keys(cfg: CfgNode) -> None:
    simclr = cfg.SIMCLR = CfgNode()
    simclr.INPUT_SIZE = 128  # side of the square views
    simclr.TEMPERATURE = 0.1  # of NT-Xent
    simclr.HIDDEN_DIM = 2048  # width of the projection head
    simclr.OUTPUT_DIM = 128  # size of the embeddings that are compared
    simclr.MIN_SCALE = 0.08  # the smallest crop, as a share of the image's area
    simclr.COLOR_STRENGTH = 1.0  # scales the colour jitter
    simclr.GRAY_PROB = 0.2  # share of views that lose their colour
    simclr.BLUR_PROB = 0.5  # share of views that are blurred
    simclr.DRIFT_WEIGHT = 0.0  # penalty on feature maps that leave those of the starting weights
    simclr.DRIFT_DIM = 0  # not for files: the width of the detector whose view of them counts
    simclr.NTXENT_WEIGHT = 1.0  # NT-Xent: between two views or, with a teacher, a view and it
    simclr.DISTILL_WEIGHT = 2.0  # squared error to the teacher's features, if there is a teacher
    simclr.GPU_BATCH = 512  # the total batch size, with SOLVER.IMS_PER_BATCH 0
    simclr.CPU_BATCH = 32  # its upper bound on a CPU, per process
    simclr.CPU_MAX_ITER = 0  # bound on a length set by EPOCHS on a CPU; 0 is none
    simclr.CACHE_GB = 4.0  # memory for decoded images, per process; as much for a teacher's tokens

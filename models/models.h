#pragma once

#include "tessera/models/config_file.h"
#include "tessera/models/decoder.h"
#include "tessera/models/export.h"
#include "tessera/models/generation.h"
#include "tessera/models/model_folder.h"
#include "tessera/models/plan_search.h"
#include "tessera/models/plans.h"
#include "tessera/models/text/jsonl_batches.h"
#include "tessera/models/text/tokenizer.h"
#include "tessera/models/text/utf8_stream.h"
#include "tessera/models/training.h"
